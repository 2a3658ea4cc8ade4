"""A partition as a module that needs only torch and nvFuser."""
