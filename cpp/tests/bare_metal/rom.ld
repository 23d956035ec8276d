/* A PC's 64 KiB of ROM, which ends with the first instruction, and then its memory. */
SECTIONS {
  .rom 0xf0000 : { *(.text .text.* .rodata .rodata.* .data.rel.ro*) }
  .reset 0xffff0 : { KEEP(*(.reset)) . = 16; }
  .bss 0x100000 : { *(.bss .bss.* COMMON) }
  /DISCARD/ : { *(.eh_frame .init_array*) }
}
