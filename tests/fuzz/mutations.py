"""Ways to spoil bytes and values."""

import datetime

NUMBERS = [0, 1, 0x7F, 0x80, 0xFF, 0xFFFF, 2**28, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]
SCALARS = [
    *(None, True, False, 0, -1, 1, 2, 0.5, 1e308, 2**63, 10**400, float("nan"), float("inf"), b"\xff"),
    *("", " ", "text", "null", "auto", "all", "10%", "1e999%", "-5%", "~", "~nobody/x", ".", "a/b", "a:b", ":", "::"),
    *("\0", "a\0.py:f", "\ud800", "é日本", "\n", "{", "{text}", "${x}", "${model.type}", "x" * 5000, "²"),
    datetime.date(2020, 1, 1),
]


def spoil_bytes(rng, data, words=()):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 16, 200])
        word = rng.choice(words) if words else rng.randbytes(length)
        number = rng.choice(NUMBERS).to_bytes(8, "little")[: rng.choice([1, 2, 4, 8])]
        start, stop, new = rng.choice(
            [
                (at, at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (at, at + length, rng.randbytes(length)),
                (at, at + len(number), number),
                (at, at + length, b""),
                (at, at, data[rng.randrange(len(data) + 1) :][:length]),
                (at, at, word),
                (at, at + length, word),
                (at, at + len(word), word),
                (at, at, word * rng.choice([2, 40, 2000])),
                (at, len(data), b""),
            ]
        )
        data[start:stop] = new
    return bytes(data)


def odd_value(rng, scalars=SCALARS, keys=("text", "a"), depth=2):
    if not depth or rng.random() < 0.6:
        return rng.choice(scalars)
    items = [odd_value(rng, scalars, keys, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([items, {rng.choice([*keys, *keys, 1, None, (1,)]): item for item in items}])


def spoil_tree(rng, tree, scalars=SCALARS, keys=("text", "a")):
    """A copy with one value replaced, added or removed."""
    if not isinstance(tree, dict | list) or not tree or rng.random() < 0.08:
        return odd_value(rng, scalars, keys)
    tree = tree.copy()
    place, action = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree))), rng.random()
    if action < 0.1:
        del tree[place]
    elif action < 0.25 and isinstance(tree, dict):
        tree[rng.choice(keys)] = odd_value(rng, scalars, keys)
    else:
        tree[place] = spoil_tree(rng, tree[place], scalars, keys)
    return tree
