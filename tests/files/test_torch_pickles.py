"""Layers that release 0.1.0 saved whole, with `torch.save`, still open. Never regenerate the file."""

import io
from pathlib import Path

import torch
from files.pickled_nodes import INPUTS, X

SAVED = Path(__file__).parent / "torch-0.1.0" / "layers.pt"


def test_pickled_layers_give_their_answers_train_and_save_again():
    saved = torch.load(SAVED, weights_only=False)
    torch.save(saved["layers"], buffer := io.BytesIO())
    again = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert len(saved["answers"]) == 13
    for layers in (saved["layers"], again):
        for name, answer in saved["answers"].items():
            found = layers[name](*map(torch.tensor, INPUTS.get(name, (X,))))
            torch.testing.assert_close(found, answer, rtol=1e-6, atol=1e-8)
        layers["own"](torch.tensor(X)).sum().backward()
        assert layers["own"].log_weight.grad.abs().min() > 0
