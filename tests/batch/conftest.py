import pytest
import transformers
from accelerate import PartialState

from tests.batch.helpers import save_model
from tests.fill_mask.test_pipeline import pipelines


@pytest.fixture(scope="session")
def causal(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("causal"))


@pytest.fixture(scope="session")
def masked(tmp_path_factory):
    folder, (stock, _) = tmp_path_factory.mktemp("masked"), pipelines()
    stock.model.save_pretrained(folder)
    stock.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def undo_what_the_command_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)
    transformers.logging.enable_progress_bar()
    PartialState._reset_state()
