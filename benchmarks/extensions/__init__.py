"""Extensions with host code."""
