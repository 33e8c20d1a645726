"""NO_PROXY, read as Go reads it."""

import pytest

from cache.auth.proxies import proxy_for


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_exempt"),
    [
        ("*.corp.test", "api.corp.test", True),
        ("*.corp.test", "corp.test", False),
        (".corp.test", "corp.test", False),
        ("CORP.test", "api.corp.test", True),
        ("corp.test", "corp.test", True),
        ("corp.test", "mycorp.test", False),
        ("localhost, *", "api.corp.test", True),
        ("corp.test:6443", "corp.test:6443", True),
        ("corp.test:6443", "corp.test", False),
        ("corp.test:443", "corp.test", True),
        ("192.0.2.0/24", "192.0.2.7:6443", True),
        ("2.7", "192.0.2.7", False),
        ("[2001:db8::1]:443", "[2001:db8::1]", True),
        ("2001:db8::1", "[2001:db8::1]:6443", True),
        (",", "corp.test", False),
        ("", "127.0.0.1", True),
    ],
)
def test_no_proxy_exempts_what_it_does_in_go(monkeypatch, no_proxy, host, is_exempt):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(f"https://{host}") == (None if is_exempt else "http://proxy.test:3128")
