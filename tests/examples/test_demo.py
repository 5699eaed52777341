"""The demo learns, and passes its own check against eager mode."""

import re

from examples import demo


def test_demo(capsys):
    demo.main()
    printed = capsys.readouterr().out
    assert "speed-up" in printed
    assert float(re.search(r"reads (\S+)%", printed)[1]) > 90
