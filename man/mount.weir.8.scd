mount.weir(8)

# NAME

mount.weir, umount.weir - mount Weir disks with mount(8) and fstab

# SYNOPSIS

*mount -t weir* _STORE_|*tmpfs*|*none* _DIR_ [*-o* _OPTION_,...]++
*umount* _DIR_

# DESCRIPTION

For the type *weir*, *mount*(8) runs *mount.weir*, which does what *weir mount*
does.

The source *tmpfs*, *none* or *memory* stands for a memory disk. A path, a URI,
a name with a dot, or a word that names a file is a store. Any other word is
refused as ambiguous.

For such a mount, *umount*(8) runs *umount.weir*, which does what *weir stop*
does. It returns when everything is durable.

# OPTIONS

An option of *weir mount* is written without its dashes, as *memory=2G* or
*wired*. All others go to mount and the file system. One that cannot be honoured
is an error.

*ro*
	Also opens a store read-only, so the mount cannot be remounted *rw*.

*remount*
	Changes the options of the file system. A larger *size* grows the disk and
	its file system, as *weir set* does. Weir's other options must be those that
	the disk started with.

*discard*
	Also lets trims make holes in an image file that was preallocated.

*nofail*
	If the store does not exist, nothing is mounted, and that is no failure.

*\_netdev*
	Add it for a remote store, so that the mount comes after the network and
	goes before it.

# OPTIONS OF TMPFS

A memory disk takes these, so that a line for *tmpfs*(5) works with only its
type changed.

*size=*_SIZE_, *nr_blocks=*_COUNT_
	The size of the device, such as *2G* or *25%*. The default is *50%* of RAM,
	or of the cgroup's limit. It cannot be 0.

*nr_inodes=*_COUNT_
	The default is one for each 4 KiB. Each takes 256 bytes of the size, and
	together they may take half. It cannot be 0.

*uid=*_USER_, *gid=*_GROUP_, *mode=*_MODE_
	Of the top folder. The default mode is 1777 for the source *tmpfs*, and
	otherwise 755.

*noswap*
	As *wired*, which takes all the memory at once.

*inode32*, *inode64*, *huge=never* and *mpol=default* are accepted. Other values
of *huge* and *mpol*, *casefold* and the quota options are refused. With
*fs=xfs* or the source *none*, *quota*, *usrquota* and *grpquota* go to the file
system.

# FLAGS

*-N* _NAMESPACE_
	Works in that mount namespace, given as a path or a process id.

*-t* _TYPE_
	*weir.ext4* and *weir.xfs* choose the file system.

*-v*
	Prints the device, or what was unmounted.

*-n*
	Changes nothing: /etc/mtab is never written.

Of *mount.weir* alone:

*-f*
	Checks the options and mounts nothing.

*-s*
	Only warns of a tmpfs option that cannot be honoured, and leaves it out.

Of *umount.weir* alone:

*-r*
	If the mount is busy, remounts it read-only and makes all of it durable.

*-f*, *-l*
	A busy mount is refused all the same. Only *weir stop --force* discards data.

# EXIT STATUS

0 for success, 1 for wrong usage or missing rights, and 32 for any other
failure.

# EXAMPLES

In /etc/fstab:

```
tmpfs     /mnt/scratch  weir  size=25%,nosuid    0 0
/dev/sdb  /mnt/data     weir  memory=2G,nofail   0 0
```

# SEE ALSO

*weir*(1), *fstab*(5), *mount*(8), *tmpfs*(5)
