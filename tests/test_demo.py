from pyro_invariance.__main__ import main


def test_ours_has_the_least_worst_case_risk_and_the_figure_is_saved(tmp_path, capsys):
    figure = tmp_path / "risk.png"
    main(["--figure", str(figure)])
    output = capsys.readouterr().out
    worst = next(line for line in output.splitlines() if line.startswith("worst case"))
    least_squares, causal, ours = map(float, worst.split()[2:])
    assert ours < 0.9 * causal < least_squares
    assert str(figure) in output
    assert figure.read_bytes().startswith(b"\x89PNG")
