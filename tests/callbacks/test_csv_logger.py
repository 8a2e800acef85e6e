"""Each value goes under its own name, whatever the file held before."""

import csv

import pytest

from mirrored import callbacks
from tests.callbacks.test_built_in import build, fit


def log(path, *epochs, **options):
    logger = callbacks.CSVLogger(path, append=True, **options)
    logger.on_train_begin()
    for epoch, logs in enumerate(epochs):
        logger.on_epoch_end(epoch, logs)
    logger.on_train_end()
    return path.read_text(encoding="utf-8-sig").splitlines()


def test_runs_with_other_metrics_share_a_file(tmp_path):
    path = tmp_path / "log.csv"
    runs = [[], ["accuracy", "mae"], ["mae"]]
    histories = [fit(build(metrics=names), [callbacks.CSVLogger(path, append=True)], 1).history for names in runs]
    for row, history in zip(csv.DictReader(path.read_text().splitlines()), histories, strict=True):
        written = {name: [float(cell)] for name, cell in row.items() if cell != "NA"}
        assert written == {"epoch": [0], **history}


def test_a_log_that_starts_in_a_later_epoch_gets_a_column(tmp_path):
    lines = log(tmp_path / "log.csv", {"loss": 1}, {"=bleu": 5, "loss": 2, "epoch": 9}, {"val_loss": 3, "=bleu": 6})
    assert lines == ["epoch,loss,val_loss,'=bleu,epoch", "0,1,NA,NA,NA", "1,2,NA,5,9", "2,NA,3,6,NA"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("epoch,mae,loss\n7,8,9\n", ["epoch,mae,loss", "7,8,9", "0,2,1"]),
        ("\ufeffepoch,mae,loss\r\n7,8,9", ["epoch,mae,loss", "7,8,9", "0,2,1"]),
        ("epoch, mae, loss\n", ["epoch, mae, loss", "0,2,1"]),
        (',"loss","epoch"\n0,9,7\n', [",loss,epoch,mae", "0,9,7,NA", "NA,1,0,2"]),
        ("My runs\nepoch,loss\n7,9\n\n8", ["My runs", "epoch,loss,mae", "7,9,NA", "8,NA,NA", "0,1,2"]),
        ("epoch,loss\n7,8,9\n", ["epoch,loss,,mae", "7,8,9,NA", "0,1,NA,2"]),
        ("# run 7", ["# run 7", "epoch,loss,mae,val_loss,val_mae", "0,1,2,NA,NA"]),
        ("\n", ["epoch,loss,mae,val_loss,val_mae", "0,1,2,NA,NA"]),
    ],
)
def test_appending_to_an_edited_file(before, after, tmp_path):
    (tmp_path / "log.csv").write_bytes(before.encode())
    assert log(tmp_path / "log.csv", {"loss": 1, "mae": 2}) == after


@pytest.mark.parametrize(
    ("before", "words"), [(b"epoch;loss\n0;1\n", "separator=','.*epoch;loss"), ("epoch".encode("utf-16"), "UTF-8")]
)
def test_a_file_that_cannot_be_continued_is_refused_before_training(before, words, tmp_path):
    (tmp_path / "log.csv").write_bytes(before)
    with pytest.raises(ValueError, match=rf"log\.csv.*{words}"):
        log(tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_bytes() == before
