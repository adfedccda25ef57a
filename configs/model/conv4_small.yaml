defaults:
  - conv4
  - _self_

filters: 32
