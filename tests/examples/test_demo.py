"""The demo runs, and so passes its own check against eager mode."""

from examples import demo


def test_demo(capsys):
    demo.main()
    assert "speed-up" in capsys.readouterr().out
