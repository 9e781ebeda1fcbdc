"""Run notebooks and keep their outputs, without progress bars and timings."""

import sys
import time

import nbclient
import nbformat

for path in sys.argv[1:]:
    start, notebook = time.monotonic(), nbformat.read(path, as_version=4)
    nbclient.execute(notebook, timeout=1800, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)
    print(f"{path}: {(time.monotonic() - start) / 60:.1f} min", flush=True)
