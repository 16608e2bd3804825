"""TLS for NBD clients and for nbds:// stores, with libnbd, qemu-img and nbdkit."""

import os
import random
import shutil
import ssl

import nbd
import pytest

import nbd_wire as wire
from harness import KIB, MIB, run, wait_until, weir

DATA = random.Random(7).randbytes(4 * MIB)
KEY, WRONG_KEY = "ab" * 32, "cd" * 32


def issue(folder, name, authority, *lines):
    """Makes NAME-key.pem and NAME-cert.pem, signed by the authority in that folder, or with None by itself."""
    key, template = folder / f"{name}-key.pem", folder / "template"
    template.write_text("\n".join([f"cn = {folder.name} {name}", "expiration_days = 2", *lines, ""]))
    run("certtool", "--generate-privkey", "--key-type=ecdsa", "--outfile", key)
    how = ["--generate-self-signed"]
    if authority:
        how = ["--generate-certificate", *signed_by(authority)]
    run("certtool", *how, "--load-privkey", key, "--template", template, "--outfile", folder / f"{name}-cert.pem")


def signed_by(authority):
    return ["--load-ca-certificate", authority / "ca-cert.pem", "--load-ca-privkey", authority / "ca-key.pem"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """`good` serves both sides. The other folders are of clients that trust the server, and that it must refuse."""
    root = tmp_path_factory.mktemp("pki")
    good = root / "good"
    good.mkdir()
    issue(good, "ca", None, "ca", "cert_signing_key", "crl_signing_key")
    issue(good, "server", good, "tls_www_server", "signing_key", "dns_name = localhost", "ip_address = 127.0.0.1")
    issue(good, "client", good, "tls_www_client", "signing_key")
    for name in "unsigned", "anonymous", "revoked", "server-only":
        (root / name).mkdir()
        shutil.copy(good / "ca-cert.pem", root / name)
    issue(root / "unsigned", "client", None, "tls_www_client", "signing_key")
    issue(root / "server-only", "client", good, "tls_www_server", "signing_key")
    issue(root / "revoked", "client", good, "tls_www_client", "signing_key")
    (good / "template").write_text("crl_next_update = 2\ncrl_number = 1\n")
    revoked = ["--load-certificate", root / "revoked/client-cert.pem", "--template", good / "template"]
    run("certtool", "--generate-crl", *signed_by(good), *revoked, "--outfile", good / "ca-crl.pem")
    return root


def key_file(rig, name="keys", user="alice", key=KEY):
    (rig.folder / name).mkdir()
    return rig.image(f"{name}/keys.psk", f"bob:{'11' * 32}\n{user}:{key}\n".encode())


def connect(uri, *, certificates=None, keys=None, user="alice"):
    handle = nbd.NBD()
    if certificates:
        handle.set_tls_certificates(str(certificates))
    else:
        handle.set_tls_psk_file(str(keys))
        handle.set_tls_username(user)
    handle.connect_uri(uri)
    assert handle.get_tls_negotiated()
    return handle


def credentials(rig, pki, kind):
    """The server's options, and the arguments of `connect`."""
    if kind == "certificates":
        return ["--tls-certificates", pki / "good"], {"certificates": pki / "good"}
    keys = key_file(rig)
    return ["--tls-psk", keys], {"keys": keys}


@pytest.mark.parametrize("kind", ["certificates", "psk"])
@pytest.mark.parametrize("place", [[], ["--listen", "127.0.0.1:0"]], ids=["unix", "tcp"])
def test_libnbd(rig, pki, kind, place):
    options, client = credentials(rig, pki, kind)
    server = rig.serve("--size", "4M", *options, *place)
    assert server.uri.startswith("nbds")
    disk = connect(server.uri, **client)
    disk.pwrite(DATA, 0)
    pieces = random.Random(1)
    ranges = [(pieces.randrange(3 * MIB), pieces.choice([1, 4 * KIB, 70000, MIB])) for _ in range(64)]
    reads = [(offset, length, nbd.Buffer(length)) for offset, length in ranges]
    cookies = [disk.aio_pread(buffer, offset) for offset, _, buffer in reads]
    while disk.aio_in_flight():
        disk.poll(-1)
    assert all(map(disk.aio_command_completed, cookies))
    assert all(buffer.to_bytearray() == DATA[offset : offset + length] for offset, length, buffer in reads)
    disk.shutdown()
    weir("restart", server.name)
    assert connect(server.uri, **client).pread(len(DATA), 0) == DATA


@pytest.mark.parametrize("kind", ["certificates", "psk"])
def test_qemu_img(rig, pki, kind):
    options, _ = credentials(rig, pki, kind)
    server = rig.serve("--size", "4M", *options, "--listen", "127.0.0.1:0")
    port = server.uri.split(":")[2].partition("/")[0]
    secret = f"tls-creds-psk,dir={rig.folder}/keys,username=alice"
    if kind == "certificates":
        secret = f"tls-creds-x509,dir={pki}/good"
    qemu = ["qemu-img", "convert", "--object", f"{secret},id=tls,endpoint=client"]
    disk = f"driver=nbd,server.type=inet,server.host=127.0.0.1,server.port={port},tls-creds=tls"
    run(*qemu, "-n", "-f", "raw", rig.image("source", DATA), "--target-image-opts", disk)
    run(*qemu, "--image-opts", disk, "-O", "raw", rig.folder / "copy")
    assert (rig.folder / "copy").read_bytes() == DATA


def test_clients_without_a_good_certificate_are_refused(rig, pki):
    server = rig.serve("--size", "1M", "--tls-certificates", pki / "good", "--listen", "127.0.0.1:0")
    for count, name in enumerate(["unsigned", "anonymous", "revoked", "server-only"], 1):
        with pytest.raises(nbd.Error):
            connect(server.uri, certificates=pki / name)
        wait_until(lambda: server.status()["tls_refusals"] == count, f"the {name} client to be counted")
    assert "certificate" in server.status()["tls_last_refusal"]
    assert connect(server.uri, certificates=pki / "good").get_size() == MIB


def test_clients_without_the_key_are_refused(rig):
    keys = key_file(rig)
    server = rig.serve("--size", "1M", "--tls-psk", keys)
    with pytest.raises(nbd.Error):
        connect(server.uri, keys=key_file(rig, "wrong", key=WRONG_KEY))
    with pytest.raises(nbd.Error):
        connect(server.uri, keys=key_file(rig, "stranger", user="carol"), user="carol")
    assert server.status()["tls_refusals"] == 2
    assert connect(server.uri, keys=keys, user="bob").get_size() == MIB


def test_plaintext_clients_learn_nothing(rig):
    server = rig.serve("--size", "1M", "--tls-psk", key_file(rig))
    plain = server.uri.replace("nbds", "nbd", 1)
    assert run("nbdinfo", "--size", plain, status=1).stdout == ""
    assert "TLS" in run("qemu-img", "info", plain, status=1).stderr
    with wire.Client(server.socket) as client:
        for message in wire.go(), wire.option(wire.LIST), wire.option(wire.STRUCTURED), wire.option(99, b"junk"):
            assert client.reply_type(message) == wire.TLS_REQD
        assert client.reply_type(wire.option(wire.STARTTLS, b"junk")) == wire.INVALID
        client.sendall(wire.option(wire.EXPORT_NAME))
        assert client.is_hung_up()


def test_plaintext_behind_starttls_ends_the_connection(rig):
    with wire.Client(rig.serve("--size", "1M", "--tls-psk", key_file(rig)).socket) as client:
        client.sendall(wire.option(wire.STARTTLS) + wire.go())
        assert client.is_hung_up()


def start_tls(rig, server, pki, version):
    """A wire client that goes on through OpenSSL."""
    context = ssl.create_default_context(cafile=pki / "good/ca-cert.pem")
    context.load_cert_chain(pki / "good/client-cert.pem", pki / "good/client-key.pem")
    context.maximum_version = version
    client = rig.enter_context(wire.Client(server.socket))
    assert client.reply_type(wire.option(wire.STARTTLS)) == wire.ACK
    secure = rig.enter_context(context.wrap_socket(client, server_hostname="localhost"))
    client.recv, client.sendall = secure.recv, secure.sendall
    return client


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_requests_that_share_records_and_a_reader_that_lags(rig, pki, version):
    server = rig.serve("--size", "4M", "--tls-certificates", pki / "good")
    client = start_tls(rig, server, pki, version)
    assert client.reply_type(wire.option(wire.STARTTLS)) == wire.INVALID
    # An option that straddles two full records leaves the end of the second inside GnuTLS, unseen by epoll.
    client.sendall(wire.option(99, bytes(12000)) * 2 + wire.option(99, bytes(8000)) + wire.go())
    for _ in range(3):
        assert client.answers(99)[-1][0] == wire.UNSUP
    assert client.answers(wire.GO)[-1][0] == wire.ACK
    client.sendall(wire.request(wire.WRITE, 0, len(DATA)) + DATA + wire.request(wire.READ, 0, len(DATA)) * 3)
    assert client.reply() == (0, 0)
    for _ in range(3):
        assert client.reply() == (0, 0) and client.take(len(DATA)) == DATA


@pytest.mark.unsanitized
def test_stalled_handshakes_hold_little_block_nobody_and_time_out(rig):
    keys = key_file(rig)
    server = rig.serve("--size", "1M", "--tls-psk", keys)
    disk, before = connect(server.uri, keys=keys), server.held_bytes()
    stalled = [rig.enter_context(wire.Client(server.socket)) for _ in range(200)]
    for client in stalled:
        assert client.reply_type(wire.option(wire.STARTTLS)) == wire.ACK
        client.sendall(b"\x16\x03\x01\x3f\xff" + bytes(16000))
    assert connect(server.uri, keys=keys).pread(1, 0) == b"\0"
    assert server.held_bytes() - before < len(stalled) * 128 * KIB
    assert all(client.is_hung_up() for client in stalled)
    assert disk.pread(1, 0) == b"\0"


@pytest.mark.parametrize("kind", ["certificates", "psk"])
@pytest.mark.parametrize("peer", ["nbdkit", "weir"])
def test_a_store_behind_tls(rig, pki, kind, peer):
    image, (options, _) = rig.image("disk.img", len(DATA)), credentials(rig, pki, kind)
    if peer == "weir":
        socket = rig.serve(image, *options).socket
    else:
        verify = ["--tls-verify-peer"] if kind == "certificates" else []
        socket = rig.nbdkit("--tls=require", *verify, f"{options[0]}={options[1]}", "file", image).socket
    uri = f"nbds+unix://alice@/?socket={socket}&tls-psk-file={options[1]}"
    if kind == "certificates":
        uri = f"nbds+unix:///?socket={socket}&tls-certificates={options[1]}"
    server = rig.serve(uri, "--memory", "1M")
    server.connect().pwrite(DATA, 0)
    weir("restart", server.name)
    assert server.connect().pread(len(DATA), 0) == DATA
    weir("stop", server.name)
    assert image.read_bytes() == DATA


def test_a_store_never_falls_back_to_plaintext_or_takes_a_wrong_key(rig):
    plain = rig.nbdkit("memory", "1M").socket
    secure = rig.serve("--size", "1M", "--tls-psk", key_file(rig)).socket
    wrong = key_file(rig, "wrong", key=WRONG_KEY)
    for socket in plain, secure:
        line = weir("serve", f"nbds+unix://alice@/?socket={socket}&tls-psk-file={wrong}", status=1).stderr
        assert "cannot connect" in line and line.count("\n") == 1


@pytest.mark.parametrize("content", [b"", b"alice\n", b"alice:\n", b"alice:abc\n", b"alice:secret\n", b":abcd\n"])
def test_a_bad_key_file_is_refused_and_not_quoted(rig, content):
    keys = rig.image("keys.psk", content)
    line = weir("serve", "--size", "1M", "--tls-psk", keys, status=1).stderr
    assert str(keys) in line and "secret" not in line and line.count("\n") == 1
    assert os.listdir(rig.run_dir) == []


@pytest.mark.parametrize("name", ["ca-cert.pem", "server-cert.pem", "server-key.pem", "ca-crl.pem"])
def test_a_bad_certificate_folder_is_refused(rig, pki, name):
    folder = shutil.copytree(pki / "good", rig.folder / "pki")
    (folder / name).write_text("junk")
    assert name in weir("serve", "--size", "1M", "--tls-certificates", folder, status=1).stderr
    (folder / name).unlink()
    (folder / name).symlink_to("missing")
    assert name in weir("serve", "--size", "1M", "--tls-certificates", folder, status=1).stderr


def test_options(rig):
    wide = ["serve", "--size", "1M", "--listen", "0.0.0.0:0"]
    assert "--tls-psk" in weir(*wide, status=2).stderr
    # TLS satisfies the rule; the missing file then ends the start before anything listens.
    assert "missing.psk" in weir(*wide, "--tls-psk", rig.folder / "missing.psk", status=1).stderr
    assert "give one" in weir("serve", "--size", "1M", "--tls-psk", "a", "--tls-certificates", "b", status=2).stderr
