"""From logits to tokens: penalties, random draws and drafts."""
