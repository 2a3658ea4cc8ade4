import os


def snapshot(folder):
    """All that can be changed about each file, link and folder in it."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        facts = status.st_mode, status.st_ino, status.st_nlink, status.st_uid, status.st_mtime_ns, status.st_ctime_ns
        found[str(path.relative_to(folder))] = content, *facts
    return found
