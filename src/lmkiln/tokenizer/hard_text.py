"""Text on which conversions tend to go wrong."""

from lmkiln.tokenizer.definition import Definition

SPACING = [
    *("", " ", "  ", "\n", "\t", "\r\n", " lead", "  two lead", "trail ", "trail  ", "a  b   c", " \n a \n\n b\n"),
    *(
        "one\r\ntwo\rthree\n\n\n",
        "\tindented\n    four\n        eight\n",
        "end of line \nnext",
        "a\x0bb\x0cc\x1cd\x85e",
    ),
    *(
        "no\xa0break\u2009thin\u3000wide\u2028line\u200bzero\ufeffmark\xadsoft",
        "▁",
        "▁lead",
        " ▁ a▁b ▁",
        "a\x00b\x01\x7f",
    ),
    *(f"a{' ' * count}b" for count in range(2, 70)),
]
DIGITS_AND_SIGNS = [
    *("1 12 123 1234 12345 1234567890123", "3.14159 1,000,000 -7e-10 0x1F 2024-01-02", "a1b22c333", "٠١٢٣ ०१२३ １２３"),
    *("½ ² Ⅻ ① ㎏ ™ … ﬁ ﬃ ﷺ", "I'm you're it's we'll HE'D THEY'VE don't 'tis o'clock it’s 'ſ", "<0x41> <0x0A>"),
    *(
        "def f(x):\n\treturn {x: [1, 2]}  # ok\n",
        "https://example.org/a?b=c&d=%20#e",
        "!!!???...---===***\n\n",
        "\\n $^",
    ),
]
EMOJI_AND_MARKS = [
    *("🙂", "a🙂b 👍🏽 👨‍👩‍👧‍👦 🇩🇪🇯🇵 ❤️ 1️⃣", "e\u0301 é \u0301 o\u0323\u0302 o\u0302\u0323 Z\u0351\u036b\u0343a\u0336"),
    *(
        "\uff21\u0301 ｶﾞｷﾞ か\u3099 \u1112\u1161\u11ab \u212b ª\u0300 \xa0\u0301",
        "\ufffd \ue000 \uffff \U0010ffff \x80\x81\x82",
    ),
]
SCRIPTS = [
    *(
        "Größere Äpfel, œufs brûlés, İstanbul'da ılık, tiếng Việt",
        "Съешь ещё этих булок",
        "ΟΔΟΣ οδός ᾯ",
        "Բարեւ გამარჯობა",
    ),
    *("اللُّغَةُ العربية لا ﻻ", "שָׁלוֹם עולם", "नमस्ते दुनिया क़ क्षि", "বাংলা தமிழ் తెలుగు ಕನ್ನಡ മലയാളം සිංහල", "น้ำใจ ภาษาไทย ລາວ ខ្មែរ"),
    *("你好，世界。漢字𠮷", "こんにちは、カタカナー", "안녕하세요 ㄱㅏ", "ሰላም ᏣᎳᎩ བོད་ မြန်မာ 𐌰𐌱 𝐀𝔅"),
]


def hard_texts(definition: Definition) -> list[str]:
    """The fixed texts, and the added tokens' spellings in context."""
    fixed = [*SPACING, *DIGITS_AND_SIGNS, *EMOJI_AND_MARKS, *SCRIPTS]
    added = [token["content"] for token in definition.added_tokens]
    spelled = [form.format(token) for token in added for form in ("{}", "a{}b", "a {0} b {0}{0}")]
    return [*fixed, " ".join(fixed), *spelled]


def vocabulary_texts(definition: Definition) -> list[str]:
    """Every token's own text, alone and run together with its neighbours', which puts each merge and score to use."""
    own = definition.build().decode_batch([[token_id] for token_id in definition.model_ids.values()], False)
    runs = ["".join(own[start : start + 3]) for start in range(0, len(own), 3)]
    return own + runs
