"""The control loop passes its own check against eager mode."""

from examples import control_loop


def test_control_loop(capsys):
    control_loop.main(steps=100)
    assert "200 steps agree" in capsys.readouterr().out
