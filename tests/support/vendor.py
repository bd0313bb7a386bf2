"""Reads what the vendor's parser exports."""

import csv
from decimal import Decimal


def vendor_rows(folder, table):
    paths = [
        *folder.glob(f"generated_output/{table}_*"),
        *folder.glob(f"mindstudio*/{table}_*.csv"),
    ]
    with paths[0].open() as file:
        return list(csv.DictReader(file))


def ns(microseconds):
    return round(Decimal(str(microseconds).strip()) * 1000)
