import pytest
from typer.testing import CliRunner

from elasticllm.cli import build_app
from tests.replay.stand_in import StandIn


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ELASTICLLM_API_KEY", raising=False)


@pytest.fixture
def server():
    with StandIn().running() as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def cli():
    """Runs a command in this process. Errors for the user come out as exceptions."""
    app = build_app(("replay", "report"))
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def write_trace(tmp_path):
    def write(rows):
        path = tmp_path / "trace.csv"
        lines = ["Timestamp,Request tokens,Response tokens", *(f"{t},{i},{o}" for t, i, o in rows)]
        path.write_text("\n".join(lines))
        return path

    return write
