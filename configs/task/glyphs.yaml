# @package _global_
# Generated characters: a quick run that needs no download.
defaults:
  - override /data: glyphs
  - override /model: conv4_small
  - override /inner_loop: characters
  - override /trainer: glyphs

task: glyphs
