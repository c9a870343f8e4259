"""Questions about modules: what wraps them, what they hold, and what inputs they want."""
