weir.conf(5)

# NAME

weir.conf - the disks of one Weir server

# SYNOPSIS

*weir serve --config* _FILE_++
*systemctl enable --now weir@*_NAME_

# DESCRIPTION

An INI file that describes up to 256 disks, which share one socket and one
budget of memory. The unit *weir@*_NAME_*.service* reads /etc/weir/_NAME_.conf,
and *weir@*_NAME_*.socket* starts it when a client connects to
/run/weir/_NAME_.socket. The file is read once, at start.

Each line is a section's heading or _KEY_ = _VALUE_. Keys are the long options
that *weir*(1) describes, without their dashes. Only *store* may repeat.

A switch takes true, yes, on or 1, or false, no, off or 0; alone it means true.
A relative path starts from the file's folder. A comment begins with a # or ;
that starts a line or follows a space. Quotes round a value keep its spaces, #
and ;.

# KEYS

## [weir]

The server. This section may be left out, and an option on the command line
replaces the same key.

*memory*, *socket*, *listen*, *tls-certificates*, *tls-psk*, *insecure*

## [disk NAME]

One disk. NBD clients pick it by _NAME_.

*store*, *size*, *sector-size*, *wired*, *spill*, *preload*, *warm-start*,
*pageout*, *compress*,
*read-cache*, *read-cache-size*, *write-log*, *write-log-size*,
*stripe*, *force*, *discard*, *max-rate*, *durability*, *journal*, *delay*,
*store-timeout*, *read-only*, *vhost-user*, *overlay*, *overcommit*

# EXAMPLE

```
[weir]
memory = 256M

[disk data]
store = data.img
size = 10G          # creates the file
max-rate = 20M

[disk scratch]
size = 64M
```

# SEE ALSO

*weir*(1), *systemd.service*(5)
