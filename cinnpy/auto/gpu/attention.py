def schedule_all(ctx, names):
    return names
