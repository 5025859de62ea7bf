"""How nodes fetch the runtime archive."""

from support.provider import Answer, archive, make_certificate, member
from support.rental import RUNTIME_PATH, column, rental_fixture  # noqa: F401


def test_a_node_refuses_a_bad_archive_keeps_none_of_it_and_takes_a_good_one_later(rental):
    node = rental.add_node()
    good = rental.provider.routes[RUNTIME_PATH].body
    rental.fleet.configure(bootstrap={"max_runtime_mb": 0.01})

    def refusal():
        done = rental.bootstrap(expect=1)
        assert column(done, "state") == ["not started"]
        assert not list(node.folder.rglob("emt_runner.py"))
        return done.stderr

    rental.provider.routes[RUNTIME_PATH] = Answer(body=b"no archive, which opening it would show")
    assert "It was not opened" in refusal()

    def endless(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(4096))

    rental.provider.routes[RUNTIME_PATH] = endless
    assert "larger than 0.01 MB" in refusal()
    rental.serve(archive(member("top/emt_runner.py"), member("top/zeros", bytes(700_000))))
    assert "unpacks to more than 0.64 MB" in refusal()
    rental.serve(archive(member("top/other.py")))
    assert "has no file emt_runner.py" in refusal()
    rental.serve(good)
    assert column(rental.bootstrap(), "started") == [True]


def test_the_download_may_be_redirected_to_another_server_only_over_https(rental, tmp_path):
    certificate = make_certificate(tmp_path / "mirror.pem")
    rental.add_node(SSL_CERT_FILE=certificate)
    packed = rental.provider.routes[RUNTIME_PATH]
    for mirror, status in [(rental.new_provider(), 1), (rental.new_provider(certificate), 0)]:
        mirror.routes["/copy"] = packed
        rental.provider.routes[RUNTIME_PATH] = Answer(302, headers={"Location": mirror.url + "/copy"})
        rental.bootstrap(expect=status)
        assert len(mirror.requests) == 1 - status
