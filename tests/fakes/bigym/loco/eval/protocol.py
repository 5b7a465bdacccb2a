def is_success(env):
    return env.pushed > 0
