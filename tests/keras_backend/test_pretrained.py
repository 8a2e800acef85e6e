"""The examples that download pretrained weights."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.pretrained


def run(name, *arguments):
    script = Path(__file__).parents[2] / "examples" / name
    return subprocess.run([sys.executable, script, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def accuracy(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


def test_a_resnet_learns_the_digits():
    assert accuracy(run("pretrained_images.py", "--size", "32", "--epochs", "2")) > 70


def test_distilbert_learns_from_raw_text():
    assert accuracy(run("pretrained_text.py", "--sentences", "256", "--length", "24")) > 70


def test_gpt2_learns_a_fact_with_lora():
    output = run("pretrained_lora.py")
    assert "Before: The capital of France is the capital of the\n" in output
    assert "After: The capital of France is Paris." in output
