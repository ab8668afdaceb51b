import pickle

import grain
import pytest

from meshift.data import remove_fields, select_fields
from meshift.errors import InputError

RECORDS = [{"ids": 1, "label": 2, "url": "a"}, {"ids": 3, "label": 4}]


@pytest.mark.parametrize(
    "make",
    [list, grain.MapDataset.source, lambda r: grain.MapDataset.source(r).to_iter_dataset()],
    ids=["sequence", "map", "iter"],
)
def test_fields_are_kept_or_dropped_and_the_source_is_untouched(make):
    assert list(select_fields("ids")(make(RECORDS))) == [{"ids": 1}, {"ids": 3}]
    assert list(remove_fields(["url", "ids"])(make(RECORDS))) == [{"label": 2}, {"label": 4}]
    assert RECORDS[0] == {"ids": 1, "label": 2, "url": "a"}


def test_function_pickles_and_can_be_used_twice():
    select = pickle.loads(pickle.dumps(select_fields(iter(["label"]))))
    assert [select(RECORDS)[1], select(RECORDS)[0]] == [{"label": 4}, {"label": 2}]


def test_missing_field_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'label'"):
        select_fields(["lable"])(RECORDS)[0]
    with pytest.raises(InputError, match="type int has no fields"):
        remove_fields(["a"])(range(3))[0]
