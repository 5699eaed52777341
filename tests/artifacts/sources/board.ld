/* A small part of qemu's mps2-an386. Nothing copies data to RAM, so there must be none. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 128K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 96K
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : { *(.data*) } > RAM
    .bss : { bss_start = .; *(.bss*) . = ALIGN(8); stack_bottom = .; } > RAM
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
    ASSERT(SIZEOF(.data) == 0, "there is data in RAM")
}
