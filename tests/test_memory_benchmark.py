import json

from PIL import Image

from benchmarks import memory


def test_auto_survives_the_batch_that_stops_the_plain_loop_and_the_fixed_split(tmp_path, capsys):
    memory.main(["--quick", "--device", "cpu", "--output", str(tmp_path)])
    results = json.loads((tmp_path / "memory.json").read_text())["results"]
    small, large = ({r["method"]: r for r in results if r["batch_size"] == n} for n in (8, 128))

    assert [r["grad_accum"] for r in small.values()] == [1, 4, 1, 1]
    assert [name for name, r in large.items() if r["survived"]] == ["auto", "auto, no probe"]
    assert large["auto"]["retries"] == 0 and large["auto"]["grad_accum"] > 4
    assert large["auto, no probe"]["grad_accum"] == 2 ** large["auto, no probe"]["retries"]
    assert all(0 < r["peak_mib"] <= r["limit_mib"] for r in results if r["survived"])
    assert capsys.readouterr().out.count("OOM") == 2
    with Image.open(tmp_path / "memory.png") as plot:
        assert plot.format == "PNG"
