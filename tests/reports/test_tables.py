from yolo_cuda.reports.tables import write_csv


def test_csv_keeps_names_whole_but_for_control_characters(tmp_path):
    names = ["Screenshot at 10.00\u202fAM.png", "写真\u30001.jpg", "می\u200cرود"]
    write_csv(tmp_path / "a.csv", ["name"], ([name] for name in (*names, "a\x1b\nb\udcff")))
    assert (tmp_path / "a.csv").read_text("utf-8").splitlines() == ["name", *names, r"a\x1b\nb\udcff"]
