import json

import pytest

from tests.data.tokenizing import prose
from tests.models.tiny import GPT2, LLAMA, write_model


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with two tiny models, and short documents in two files."""
    folder = tmp_path_factory.mktemp("inputs")
    write_model(folder / "gpt2", GPT2)
    write_model(folder / "llama", LLAMA)
    for part in range(2):
        records = ({"body": prose(3 + at % 17, 100 * part + at)} for at in range(60))
        (folder / f"part{part}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder
