from shohin.cli.terminal import say_json


def test_json_has_null_for_what_is_not_finite(capsys):
    say_json({"losses": [float("nan"), 1.5], "peak": float("inf")})
    assert capsys.readouterr().out == '{"losses": [null, 1.5], "peak": null}\n'
