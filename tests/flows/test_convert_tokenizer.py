import subprocess
import sys

import pyarrow as pa

from lmkiln.tokenizer.training import train


def test_the_flow_converts_under_a_real_server(tmp_path):
    train("bpe", [pa.array(["red green"])], None, [])[0].write(tmp_path)
    program = "from lmkiln.api import run_flow; print(run_flow('convert_tokenizer', source='.', out='out')['engine'])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip() == "tokenizers"
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (tmp_path / "tokenizer.json").read_bytes()
