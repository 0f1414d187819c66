import nbclient
import nbformat
import pytest

import kit

# Each notebook ends with a `score`. Chance is 1/6 for classification, and about 1/4 for video and retrieval.
LEAST_SCORES = {
    "classification": 0.45,
    "video": 0.8,
    "retrieval": 0.38,
    "samplers_and_resume": 1,
    "pixels_and_views": 0.6,
    "submission": 0.45,
    "detection": 0.7,
    "image_text": 0.3,
}
CHEAPER = {"retrieval": ("PER_CLASS, SIZE = 40, 128", "PER_CLASS, SIZE = 20, 96")}


@pytest.mark.parametrize("path", sorted(kit.REPOSITORY.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.long
def test_a_notebook_runs_and_draws(path):
    notebook = nbformat.read(path, 4)
    if path.stem in CHEAPER:
        usual, cheaper = CHEAPER[path.stem]
        (cell,) = [cell for cell in notebook.cells if usual in cell.source]
        cell.source = cell.source.replace(usual, cheaper)
    # A cell's value comes as one message, while the kernel may split printed text anywhere.
    score_cell = nbformat.v4.new_code_cell("float(score)")
    notebook.cells.append(score_cell)
    nbclient.execute(notebook, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "DataWarning" not in "".join(output.get("text", "") for output in outputs)
    (score,) = [output for output in score_cell.outputs if output.output_type == "execute_result"]
    assert float(score.data["text/plain"]) >= LEAST_SCORES[path.stem]
