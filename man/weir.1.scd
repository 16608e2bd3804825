weir(1)

# NAME

weir - memory disks and a paced write-back cache

# SYNOPSIS

*weir* _COMMAND_ [_ARGUMENT_...] [_options_]++
*weir* _COMMAND_ *--help*++
*weir --version*

# DESCRIPTION

Weir makes disks in RAM, and caches slow disks in RAM, from user space.

A _STORE_ is where a cached disk's bytes rest: a file, a block device, an NBD
URI, or *rbd:*_POOL_/_IMAGE_ with the Ceph module. Several make a stripe. With
none, *--size* makes a memory disk, whose contents end with its server.

A file or a device is raw, unless its name follows a format: *qcow2:*_FILE_, or
with *--overlay* or *--read-only* also *vmdk:*, *vhdx:*, *vdi:* or *vpc:*. Weir
runs *qemu-nbd*(8) for these. A format is never guessed.

A _SIZE_ is bytes, or takes K, M, G or T, always powers of 1024. A _TIME_ takes
ms, s, m or h. Where a command takes the _NAME_ of a running disk, its mount
point or device will do, written with a slash.

# EXAMPLES

A file system in RAM, and a slow disk behind a cache:

```
weir mount --size 8G /mnt/scratch
weir mount /dev/sdb --memory 2G /mnt/data
```

See how much is unwritten, then write it all and unmount:

```
weir status
weir stop /mnt/data
```

Without root, for QEMU or any NBD client:

```
weir serve vm.img --memory 2G --vhost-user vm.sock
```

# COMMANDS

## weir serve [STORE...] [options]

Runs a disk in the foreground, and prints its NBD URI once it listens. It takes
the *DISK OPTIONS*. SIGTERM and SIGINT mean *weir stop*, except that if a mount
is busy or a store fails, the stop stays pending and finishes as soon as it can.

## weir attach [STORE...] [options]

Runs a disk in the background, and prints its block device. It needs root. It
takes the *DISK OPTIONS*, and:

*--via* _DRIVER_
	How the device is made: *ublk*, *fuse* (under a loop device), or *kernel*,
	which is for plain memory disks and has no server in the data path. The
	default, *auto*, is ublk where the kernel has it, and otherwise fuse.

## weir mount [STORE...] [options] DIR

Attaches a disk and mounts it with discard. It formats only a memory disk or a
file that it has just created, unless it is given *--mkfs*. If a step fails, the
earlier ones are undone. It takes the options of *weir attach*, and:

*--partition* _N_
	The file system is on that partition. *--mkfs* then formats only that.

*--fs* _TYPE_
	What to make: *ext4* (default) or *xfs*.

*--mkfs*
	Make a file system on a store that exists and is blank.

*--force*
	Let *--mkfs* erase a store that is not blank, whatever it holds.

*--owner* _USER_[:_GROUP_]
	The owner of the top folder.

*--mode* _MODE_
	The mode of the top folder, in octal.

*--options* _LIST_, *-o* _LIST_
	As for *mount*(8).

## weir list

Prints a line for each of your running disks. A disk whose server was killed is
listed as *down*, until *weir stop* clears it.

## weir status [NAME] [options]

Shows how much is unwritten and how long until it is safe, with memory, hit
ratio, latency and the health of each store.

*--format* _FORMAT_
	One of *table* (default), *json* and *prometheus*.

## weir top [NAME] [options]

Shows the same live, with graphs. The arrow keys choose a disk, and *q* quits.

*--interval* _TIME_
	The time between samples. Default 1s.

## weir sync NAME

Returns when all that was written before it is durable, in any mode. That
includes what the kernel still held for its device, its partitions, the devices
stacked on them, and their file systems.

## weir stop NAME|DIR|DEVICE [options]

Unmounts, detaches, writes everything out and ends the disk. A mount that is in
use is refused. If the store fails, the disk keeps its data and keeps running.
It also clears up after a server that was killed.

*--force*
	Stop at once, and *discard* what is not yet written. A server that does not
	answer is killed, unless it has other disks.

## weir set NAME [options]

Changes a running disk. A change that is refused changes nothing.

*--size* _SIZE_
	Grow the disk, and its device and file system.

*--memory* _SIZE_
	The budget of its server. A smaller one gives the RAM back.

*--delay* _TIME_
	The age at which data is written.

*--max-rate* _SIZE_
	The cap on background writing, or *off*.

*--store-timeout* _TIME_
	How long a store may fail before requests do.

## weir reload NAME|FILE

Reads the config file of the disk's server again. New disks start, changed
settings apply, and disks that have left the file are drained and stopped; but a
memory disk or an overlay runs on, and is named. A mistake in the file changes
nothing.

## weir restart NAME [options]

Puts a new worker process under a live disk. Nothing is lost. Mounts carry on,
and NBD clients must reconnect.

*--upgrade*
	Go on under the program that is now at the path from which the server was
	started. One that cannot take over leaves the old one serving.

## weir snapshot NAME SNAPSHOT [options]

Makes a read-only disk called _SNAPSHOT_, of the disk as it is now, and prints
its NBD URI. The source keeps serving, and if it is mounted it is frozen for an
instant. The snapshot holds what the source overwrites afterwards. One that runs
out of room fails alone. It takes *--memory*, *--spill*, *--store-timeout*,
*--socket*, *--listen*, *--vhost-user*, *--tls-certificates*, *--tls-psk* and
*--insecure* from the *DISK OPTIONS*.

## weir clone SOURCE [DIR] [options]

Makes a writable copy of a running disk or a snapshot, which holds only what it
and its source change afterwards. With _DIR_ it mounts the copy, and with
*--via* alone it prints a block device. Otherwise it needs no root, and prints
an NBD URI. Snapshots and clones end at *weir stop* or a reboot, and their
source cannot be stopped before them without *--force*. It takes the options of
*weir snapshot*, and *--name*, *--compress*, *--overcommit*,
*--via*, *--owner*, *--mode*,
*--options* and *--partition*, which defaults to that of a mounted source.

## weir save NAME FILE [options]

Writes the disk, as it is now, to a sparse raw image. The disk keeps serving,
and if it is mounted it is frozen for an instant. _FILE_ appears only when it is
whole and durable.

*--force*
	Replace _FILE_, unless it is in use or has a journal to replay.

*--memory* _SIZE_
	The most RAM for what the disk overwrites before that is saved.

*--spill* _DIR_
	Let that outgrow *--memory*, into an unnamed file in _DIR_.

## weir reset NAME|DIR|DEVICE

Drops every change of an overlay or a clone. A mount is unmounted and mounted
again. A mount or device that is in use is refused, and so is a disk with a
virtual machine on its vhost-user socket. NBD clients stay connected.

## weir recover STORE... [options]

Replays the journal of a deferred disk, or a write log, and leaves a plain raw
image. After a crash, run it before any other program opens the store. Starting
the disk does the same.

*--journal* _STORE_
	The journal, if it is not _STORE_.weir-journal.

*--write-log* _STORE_
	The write log that the disk last ran with.

*--force*
	Go on although the journal or the log is lost, names another disk, or is
	older than the store.

## weir bench [TARGET] [options]

Measures disks in the style of bonnie and dd, with CPU, context switches, page
faults and TLB shootdowns. With no _TARGET_ it compares the ways to reach a
temporary memory disk. A _TARGET_ is a running disk's name, an NBD URI, a file
or a block device, and is only read unless you give *--write*.

*--size* _SIZE_
	How much of each disk to use. Default 256M.

*--time* _TIME_
	The time for each phase.

*--only* _LIST_
	The subjects to measure, such as direct,pread.

*--write*
	Also run the phases that *overwrite* the _TARGET_.

*--format* _FORMAT_
	Either *table* (default) or *json*.

# DISK OPTIONS

*--store* _STORE_
	The same as a _STORE_ argument.

*--name* _NAME_
	The name of the disk and of its NBD export. Default: the first free of
	weir0, weir1, ...

*--size* _SIZE_
	The size of a memory disk, or of a file to create. A memory disk's may be a
	percentage of RAM, or of the cgroup's limit.

*--sector-size* _SIZE_
	The logical sector that the disk shows: 512, 1K, 2K or 4K. By default it is
	the store's own if the store is blank or its contents are known to work with
	that, and otherwise 512.

*--memory* _SIZE_
	The most data to hold in RAM. It may be a percentage of RAM, or of the
	cgroup's limit. Default: a plain memory disk's size, up to half of RAM;
	otherwise a quarter of RAM, or less beside other servers.

*--wired*
	Allocate and lock the memory now. Otherwise it is taken on use, and the
	kernel may swap it.

*--overlay*
	Only read the store, which others may then share. Changes are held as a
	memory disk's data is, and end when the disk stops.

*--compress* _ALGORITHM_
	*lz4* or *zstd*: compress the data of a memory disk or an overlay once it has
	been idle for *--delay*, or when memory is short. *--memory* counts raw and
	compressed data, and *--size* may exceed it. Default *off*.

*--spill* _DIR_
	Let a memory disk or an overlay outgrow *--memory*, into an unnamed file in
	_DIR_.

*--overcommit*
	Allow a device or mount that can run out of RAM. Writes then fail, and its
	file system may lose data.

*--discard*
	Let trims and zeroes make holes in an image file that was preallocated.
	Without it, such a file keeps all its space.

*--preload*
	Read the store in at start, as far as it fits.

*--warm-start*
	Remember which pages were cached, and read them in at the next start,
	hottest first.

*--pageout* _POLICY_
	Which pages to give up: *s3-fifo* (default), *one-pass* or *second-lap*.

*--read-cache* _STORE_
	Keep what is read on this fast store too, such as a partition of an SSD. It
	is used whole. It is warm after a clean stop, and its failure loses nothing.

*--read-cache-size* _SIZE_
	Create the read cache as a file of this size, from 4M to 8T, if it is
	missing.

*--write-log* _STORE_
	Make flushes durable on this fast store, and write the slow one later. It is
	used whole. After a crash the disk needs its log: start it with the same
	option, or run *weir recover*.

*--write-log-size* _SIZE_
	Create the write log as a file of this size, from 1M to 1T, if it is
	missing.

*--stripe* _SIZE_
	The interleave of several stores. Default: that of their labels, or 64K.

*--force*
	Let a new stripe, or a first use of an SSD, erase stores that are not
	blank.

*--max-rate* _SIZE_
	Cap background writing, per second and per store; or *off*.

*--durability* _MODE_
	With *safe*, the default, a flush returns when the store has everything.
	With *through*, each write waits for the store. With *deferred*, a flush
	returns at once, and a power cut takes the disk back to a consistent state
	of up to about twice *--delay* before.

*--journal* _STORE_
	The journal of a deferred disk. Default, beside a file:
	_STORE_.weir-journal.

*--delay* _TIME_
	The age at which data is written without a flush. Default 5s.

*--store-timeout* _TIME_
	How long a store may keep failing before waiting requests get its error.
	Default 30s.

*--read-only*
	Refuse writes, and open the store for reading only.

*--socket* _PATH_
	The NBD socket, for its owner alone. Default: _NAME_.nbd in the run folder.

*--listen* _HOST_:_PORT_
	Serve NBD on TCP. Beyond loopback it needs TLS or *--insecure*.

*--vhost-user* _PATH_
	Also serve a virtual machine, on this socket.

*--tls-certificates* _DIR_
	Require TLS and a client certificate. _DIR_ holds ca-cert.pem,
	server-cert.pem and server-key.pem.

*--tls-psk* _FILE_
	Require TLS and one of these pre-shared keys, a _USER_:_HEX_ on each line.

*--insecure*
	Let *--listen* reach beyond loopback with no authentication or encryption.

*--config* _FILE_
	Serve the disks that this file describes; see *weir.conf*(5). For *weir
	attach* and *weir mount* it must describe only one.

# ENVIRONMENT

*WEIR_RUN_DIR*
	The run folder, which holds sockets and locks. Default: /run/weir for root,
	else $XDG_RUNTIME_DIR/weir, else /tmp/weir-_UID_. Commands see only the
	disks in their own run folder.

*CEPH_CONF*, *CEPH_ARGS*
	Ceph's configuration file and options, for *rbd:* stores.

# EXIT STATUS

0 when done, 1 when it failed, and 2 for wrong usage.

# SEE ALSO

*weir.conf*(5), *mount.weir*(8), *libweir*(3)

The full manual is in share/doc/weir under the prefix of the installation. Start
with guide/recipes.md, guide/durability.md and guide/caveats.md.
