mount.weir(8)

# NAME

mount.weir, umount.weir - mount Weir disks with mount(8) and fstab

# SYNOPSIS

*mount -t weir* _STORE_|*none* _DIR_ [*-o* _OPTION_,...]++
*umount* _DIR_

# DESCRIPTION

For the type *weir*, *mount*(8) runs *mount.weir*, which does what *weir mount*
does. The source is a store, or *none* for a memory disk.

For such a mount, *umount*(8) runs *umount.weir*, which does what *weir stop*
does. It returns when everything is durable, and refuses a busy mount even with
*-l* or *-f*.

# OPTIONS

An option of *weir mount* is written without its dashes, as *memory=2G* or
*wired*. All others go to the file system.

*ro*
	Also opens the store read-only, so the mount cannot be remounted *rw*.

*\_netdev*
	Add it for a remote store, so that the mount comes after the network and
	goes before it.

The helper's own *-f* checks the options and mounts nothing. It accepts *-s*,
*-n* and *-v*, and ignores them.

# EXAMPLES

In /etc/fstab:

```
none      /mnt/scratch  weir  size=8G,mode=1777  0 0
/dev/sdb  /mnt/data     weir  memory=2G,nofail   0 0
```

# SEE ALSO

*weir*(1), *fstab*(5), *mount*(8)
