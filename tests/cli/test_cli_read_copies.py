"""`--read` withholds a file of secrets under its other usual names too."""

from rillet._cli.read_tool import read_tool

WITHHELD = """
    env.local ENV.Production env-prod env.production.local app.env.staging #.env# .#.env prod.env~
    prod.env.bak .prod.env.swp env.local.orig credentials.json.old secrets.yml~ cypress.env.json
    terraform.tfvars prod.auto.tfvars.json terraform.tfstate terraform.tfstate.1700000000.backup
"""
READABLE = "env.py env.d.ts env.test.ts environment.yml .env.example main.tf notes.txt~ #notes# ~"


def test_variants_and_copies_are_withheld_and_source_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    for name in (*WITHHELD.split(), *READABLE.split()):
        (tmp_path / name).write_text("A=1")
    (tmp_path / "env-test").mkdir()
    assert set(read_tool(str(tmp_path))(".").split()) == {*READABLE.split(), "env-test/"}
