"""From a config's parts to a session that trains, evaluates, predicts or exports."""
