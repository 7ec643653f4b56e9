import os
import subprocess
import sys
from pathlib import Path


def test_bash_completes_commands_recipes_and_keys_and_leaves_values_to_files(tmp_path):
    (tmp_path / "mine.yaml").touch()
    typed = ["pub", "train m", "train demo train.st", "train demo data.source = da"]
    script = """
        eval "$(_LMKILN_COMPLETE=source_bash lmkiln)"
        for line in "$@"; do
            COMP_WORDS=(lmkiln $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _lmkiln_completion lmkiln; echo "${COMPREPLY[*]}"
        done"""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    offered = subprocess.check_output(["bash", "-c", script, "-", *typed], cwd=tmp_path, env=environment, text=True)
    assert offered.splitlines() == ["publish", "music mine.yaml", "train.steps= train.steps=null", ""]
