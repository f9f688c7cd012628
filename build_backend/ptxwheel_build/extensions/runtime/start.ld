/* Takes the static initializers away from the dynamic loader. start.cpp runs them. */
SECTIONS {
  .ptxwheel_initializers : ALIGN(8) {
    HIDDEN(ptxwheel_first_initializer = .);
    KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*)))
    KEEP(*(.init_array))
    HIDDEN(ptxwheel_initializers_end = .);
  }
} INSERT BEFORE .init_array;
