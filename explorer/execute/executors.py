def nvfuser_problem() -> str | None:
    try:
        import nvfuser_direct  # noqa: F401
    except ImportError as error:
        return str(error)
    return None
