import subprocess
import sys
from pathlib import Path

import pytest

from rillet._types.errors import ADVICE

ROOT = Path(__file__).parents[2]
ERRORS = "src/rillet/_types/errors.py"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_remedy_in_the_source_has_advice(tmp_path):
    """mypy checks the source as if a remedy could only be a key of `ADVICE`."""
    source = (ROOT / ERRORS).read_text("utf-8")
    narrowed = f"from typing import Literal\nRemedy = Literal{list(ADVICE)}\n"
    assert source.count("Remedy = str\n") == 1
    (shadow := tmp_path / "errors.py").write_text(source.replace("Remedy = str\n", narrowed))
    command = [sys.executable, "-m", "mypy", "--shadow-file", ERRORS, shadow]
    checked = subprocess.run(
        [*command, "--cache-dir", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
