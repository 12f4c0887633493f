"""What Shunter knows about training without loading torch: settings, models, engines, memory."""
