"""Makes seeded random file calls in the working directory, and prints each result and the final tree.

usage: random_files.py SEED COUNT ordinary|obeyed
"""
import ctypes
import errno
import os
import random
import stat
import sys

seed, count, kind = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
ordinary = kind == "ordinary"
rng = random.Random(seed)
libc = ctypes.CDLL(None, use_errno=True)
top = os.getcwd()
DIRS = ["a", "b", "c"] if ordinary else ["a", "b", ".vscode", ".claude", "node_modules"]
FILES = ["f", "g"] + DIRS if ordinary else ["f", "g", ".env", ".envrc", "settings.json"]


def path(last):
    parts = [rng.choice(DIRS) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
    if parts and rng.random() < 0.1:
        parts.append(rng.choice([".", "..", ""]))
    name = "/".join(parts + [rng.choice(last)])
    if ordinary and rng.random() < 0.05:
        name += rng.choice(["/", "/."])
    return rng.choice(["", "", "", "./", top + "/", "/proc/self/cwd/"]) + name


def write(name, flags, mode, text):
    fd = os.open(name, flags, mode)
    try:
        return os.write(fd, text.encode()), oct(os.fstat(fd).st_mode), os.get_blocking(fd)
    finally:
        os.close(fd)


def on_descriptor(name, action):
    fd = os.open(name, os.O_RDONLY)
    try:
        return action(fd)
    finally:
        os.close(fd)


def rename2(old, new, flags):
    if libc.renameat2(-100, old.encode(), -100, new.encode(), flags) != 0:
        raise OSError(ctypes.get_errno(), "")


def choose(n):
    file, other, dir, other_dir = path(FILES), path(FILES), path(DIRS), path(DIRS)
    mode = rng.choice([0o644, 0o600, 0o755, 0o444])
    flags = rng.choice([os.O_WRONLY, os.O_RDWR])
    for flag, chance in (os.O_CREAT, 0.8), (os.O_EXCL, 0.2), (os.O_TRUNC, 0.4), (os.O_APPEND, 0.4), (os.O_NOFOLLOW, 0.1):
        flags |= flag if rng.random() < chance else 0
    target, plain = rng.choice(FILES), rng.choice(FILES)
    calls = [
        *[(write, file, flags, mode, f"{n};")] * 5,
        *[(os.mkdir, dir, rng.choice([0o755, 0o700]))] * 3,
        (os.rmdir, dir), (os.unlink, file), (os.unlink, file), (os.rename, file, other), (os.rename, dir, other_dir),
        (rename2, file, other, 1), (os.symlink, target, file), (os.chmod, file, mode), (os.truncate, file, n % 7),
        (os.utime, file, (n, n)), (os.access, file, os.W_OK), (os.umask, rng.choice([0o022, 0o077, 0o002])),
        (lambda name: sorted(os.listdir(name)), dir), (lambda name: oct(os.lstat(name).st_mode), file),
        (lambda name: on_descriptor(name, lambda fd: os.read(fd, 99)), file),
        (lambda name: on_descriptor(name, lambda fd: os.fchmod(fd, mode | (0o700 if ordinary else 0))), file),
        (lambda name, plain: on_descriptor(name, lambda fd: os.unlink(plain, dir_fd=fd)), dir, plain),
    ]
    if ordinary:
        calls[15] = (lambda name: os.chmod(name, mode | (0o700 if os.path.isdir(name) else 0)), file)
        calls += [(os.link, file, other), (rename2, file, other, 2), (os.chown, file, -1, os.getgid()), (os.chown, file, 0, -1),
                  (os.setxattr, file, "user.a", b"1"), (os.removexattr, file, "user.a")]
    return rng.choice(calls)


def show(dir):
    for entry in sorted(os.scandir(dir), key=lambda e: e.name):
        info = entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False):
            show(entry.path)
        elif entry.is_symlink():
            print("tree", entry.path, "->", os.readlink(entry.path))
        else:
            print("tree", entry.path, stat.filemode(info.st_mode), info.st_nlink, open(entry.path).read())


os.umask(0o022)
for n in range(count):
    call, *args = choose(n)
    try:
        result = call(*args)
    except OSError as error:
        result = errno.errorcode[error.errno]
        # A file with a slash after it, onto a directory above it, has two faults. Kernels differ in which they name.
        if call is os.rename and result == "ENOTEMPTY" and any(a.endswith("/") for a in args) and not os.path.isdir(args[0]):
            result = "ENOTDIR"
    print(n, call.__name__, str(args).replace(top, "TOP"), result)
show(".")
