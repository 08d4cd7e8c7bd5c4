"""Prints the five likeliest labels of each JPEG file that is named. See docs/how-to/images.md."""

import sys
from pathlib import Path

from tritonq import Client

names = sys.argv[1:] or sys.exit("usage: python classify.py FILE.jpg ...")
uploads = [Path(name).read_bytes() for name in names]

job = Client().submit("classify", {"JPEG": uploads}, class_count={"probabilities": 5}, on_row_error="skip")
result = job.result(timeout=120)
for row, name in enumerate(names):
    if row in result.errors:
        print(f"{name}: skipped: {result.errors[row]}")
        continue
    print(f"{name}:")
    for text in result["probabilities"][row]:
        probability, _index, label = text.decode().split(":", 2)
        print(f"  {float(probability):4.0%}  {label}")
