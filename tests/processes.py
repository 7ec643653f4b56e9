import psutil


def is_alive(process):
    """By the system's table of processes, which lmkiln's locks have no part in."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
