import csv

import pytest
from support.data_readers import read_records


@pytest.fixture(params=["objects", "csv"])
def read_label_cells(request, tmp_path):
    """Return a function that reads label cells, either as Python objects or as `csv.writer` formats them."""

    def read_label_cells(cells, column="label", **options):
        source = [{"text": f"t{index}", column: cell} for index, cell in enumerate(cells)]
        if request.param == "csv":
            with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("text", column), *map(dict.values, source)])
            source = tmp_path / "a.csv"
        return read_records("classify", source, **options)

    return read_label_cells
