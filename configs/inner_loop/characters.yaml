# @package algorithm
# Each algorithm's own rate and steps suit small images.
{}
