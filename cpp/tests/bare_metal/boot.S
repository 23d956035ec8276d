// Stands in for the BIOS: takes the processor from reset to 64-bit mode with AVX-512, and calls main.

        .text
        .code16
start:  lgdtl %cs:gdt_pointer - 0xf0000
        // Page tables at 0x1000, which map the first 2 MiB to themselves. Memory starts as zeros.
        movl $0x2003, 0x1000
        movl $0x3003, 0x2000
        movl $0x83, 0x3000
        mov $0x1000, %eax
        mov %eax, %cr3
        mov $0x40620, %eax      // OSXSAVE, OSXMMEXCPT, OSFXSR and PAE
        mov %eax, %cr4
        mov $0xc0000080, %ecx   // EFER
        mov $0x100, %eax        // long mode
        xor %edx, %edx
        wrmsr
        mov $0x80000003, %eax   // paging, coprocessor and protection
        mov %eax, %cr0
        ljmpl $8, $long_mode

        .code64
long_mode:
        mov $0x90000, %esp
        mov $0xd, %eax          // turns on all the vector registers that the processor has
        xor %ecx, %ecx
        cpuid
        and $0xe7, %eax
        xor %ecx, %ecx
        xor %edx, %edx
        xsetbv
        call main
        ud2                     // with no handler, this ends the emulator

gdt:    .quad 0, 0x00209b0000000000
gdt_pointer:
        .word 15
        .long gdt

        .section .reset, "ax"
        .code16
        ljmp $0xf000, $start - 0xf0000

        .section .note.GNU-stack, ""
