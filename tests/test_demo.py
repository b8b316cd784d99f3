import re

from models import demo


def test_the_demo_trains_in_fp16_as_well_as_in_fp32(capsys):
    assert demo.main() == 0
    printed = capsys.readouterr().out
    rows = re.findall(r"^fp(16|32) \S+ +([\d.]+)% +\S+ +(\d+)", printed, re.MULTILINE)
    (_, low, low_scale), (_, wide, wide_scale) = rows
    assert float(low) >= 95
    assert abs(float(low) - float(wide)) <= 1
    assert int(low_scale) > int(wide_scale) == 1
    assert "Alpaydin" in printed
