from tests.lab import demo


def test_the_demo_shows_a_miss_and_then_a_hit(capsys, monkeypatch):
    monkeypatch.setenv("LAB_SLOWER", "10")  # On a busy machine, a query would otherwise be sent twice.
    assert demo.main() == 0
    results = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines() if "getaddrinfo" in line]
    assert results == ["miss, SA queries: 1", "hit, SA queries: 0"]
