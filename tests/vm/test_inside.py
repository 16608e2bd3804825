"""Weir itself inside the guest, on its kernel."""


def test_weir_serves_on_the_guests_kernel(boot):
    boot(
        """
        test -c /dev/ublk-control -a -b /dev/nbd0 -a -c /dev/fuse
        head -c 2M /dev/urandom >/tmp/payload
        mkfifo /tmp/uri
        "$WEIR" serve /dev/ram0 --name inner >/tmp/uri &
        read -r uri </tmp/uri
        nbdcopy /tmp/payload "$uri"
        "$WEIR" stop inner
        cmp -n 2M /tmp/payload /dev/ram0
        """
    ).finish()
