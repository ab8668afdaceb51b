import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshift.data import PackedRows, tokenize
from meshift.errors import InputError
from tests.data.tokenizing import END, whole


def packed(folder, tokenizer, texts, seq):
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return PackedRows(tokenize(folder / "a.jsonl", tokenizer), seq)


@given(
    lengths=st.lists(st.integers(1, 12), min_size=4, max_size=12),
    seq=st.integers(1, 7),
)
def test_rows_match_a_token_by_token_walk(tmp_path, tokenizer, lengths, seq):
    texts = ["QWERTYUIOPZX"[:length] for length in lengths]
    stream = [(t, n) for n, text in enumerate(texts) for t in [*whole(tokenizer, text), 0]]
    rows = packed(tmp_path, tokenizer, texts, seq)
    assert len(rows) == (len(stream) - 1) // seq
    for i, row in enumerate(rows):
        ids, owners = map(list, zip(*stream[i * seq : (i + 1) * seq + 1], strict=True))
        assert {name: values.tolist() for name, values in row.items()} == {
            "inputs": ids[:-1],
            "targets": ids[1:],
            "segment_ids": [owner - owners[0] + 1 for owner in owners[:-1]],
            "positions": [at - owners.index(owners[at]) for at in range(seq)],
            "weights": [owners[at] == owners[at + 1] for at in range(seq)],
        }
        assert [str(values.dtype) for values in row.values()] == ["int32"] * 4 + ["float32"]


def test_end_of_text_inside_a_document_does_not_split_it(tmp_path, tokenizer):
    row = packed(tmp_path, tokenizer, [f"QW{END}ER"], 5)[0]
    assert (row["segment_ids"].tolist(), row["weights"].tolist()) == ([1] * 5, [1] * 5)


@pytest.mark.parametrize(("size", "count"), [(3, 3), (0.2, 2), (0.001, 1)])
def test_held_out_rows_are_the_last_and_not_trained_on(tmp_path, tokenizer, size, count):
    rows = packed(tmp_path, tokenizer, ["QWERTYUIOPZXCVBNMLKJ"], 2)
    train, held = rows.hold_out(size)
    assert (len(train), len(held)) == (10 - count, count)
    assert [r["inputs"].tolist() for r in [*train, *held]] == [r["inputs"].tolist() for r in rows]


def test_impossible_sizes_are_refused(tmp_path, tokenizer):
    rows = packed(tmp_path, tokenizer, ["QWER"], 1)
    for size in (0, -1, 4, 0.99, 1.5, float("nan")):
        with pytest.raises(InputError, match="Cannot hold out"):
            rows.hold_out(size)
    with pytest.raises(InputError, match="has 5 tokens, and a row of 5 needs 6"):
        PackedRows(rows.tokens, 5)
    with pytest.raises(InputError, match="seq is 0"):
        PackedRows(rows.tokens, 0)
