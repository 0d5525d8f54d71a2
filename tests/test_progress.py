import io

import tqdm.std

from torchcal.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written(stream, seconds, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with progress_bar("runs", seconds) as bar:
        for _ in range(seconds):
            clock[0] += 1
            bar.update()
    return stream.getvalue()


def test_a_log_gets_a_few_plain_lines(monkeypatch):
    text = written(io.StringIO(), 1000, monkeypatch)
    assert text.split("\n")[-3:] == ["runs: 14% after 02:15", "runs: 40% after 06:45", ""]
    assert text.count("\n") == 5 and "\r" not in text


def test_a_terminal_gets_a_bar(monkeypatch):
    assert written(Terminal(), 10, monkeypatch).count("\r") > 5
