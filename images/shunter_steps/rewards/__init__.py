"""GRPO's reward functions, which run in a process of their own."""
